"""Workers on a Ray cluster.

The front starts a `driver`, which has Ray place one `keeper` actor for each worker, and says where
they are. Requests then go straight from the front to the workers over TCP, and not through Ray.
"""
