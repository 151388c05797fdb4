"""The executor that runs clients on a Ray cluster.

    the parent           a stub of the parent's          an actor on each node        that node's stubs
    RayExecutor  ──────  Driver                    ════  NodeActor            ──────  RemoteRunner
                         Cluster, NodeClient,            CallQueue, Outbox
                         SharedObjects

A single line is shared memory, and the double one is Ray. Only the two ends read tasks and their results; in between
they are bytes, so neither the driver nor an actor loads torch.
"""
