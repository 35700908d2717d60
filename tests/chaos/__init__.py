"""A small bank under kills, freezes, cut connections and server crashes, and its checker."""
