"""The dispatcher: metadata, hooks, discovery and selection. It knows no op.

A call goes one way:

    shortcut or library    is a tracer watching, or a gradient needed?
    plan                   looks the call's metadata up in a cache; on a miss:
      op                     the spec checks the arguments
      selection              modes and predicates choose among the kernels of the `registry`
      first_use              an untested kernel is checked, in the child of an `examination`
    kernel                 one backend's function
"""
