"""The federation on a Ray cluster.

    parent                  a stub of the parent's         an actor on each node        that node's stubs
    executor.OnRay  ──────  driver.Driver            ════  node.Node            ──────  runner.RemoteRunner
                            cluster, member, store         shift, outbox

A single line is shared memory, and the double one is Ray. Only the two ends read tasks and their results; in between
they are bytes, so neither the driver nor an actor loads torch.
"""
