"""A Django backend that stands in for a load balancer before the nodes of a cluster."""
