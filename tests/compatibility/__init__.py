"""Tests of the two promises in docs/compatibility.md, against recordings of earlier releases.

`record` makes a recording. `recording/` has the scenes that it runs, and `recorded/` the results.
Every release keeps its stored rows there. Only the latest release also keeps `writes.sql`, the SQL
of its web processes, and `surface.json`, the names that its manual shows.
"""
