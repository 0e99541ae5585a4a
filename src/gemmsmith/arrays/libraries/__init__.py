"""One adapter for each optional array library, in a file with the name of its package.

`registry` finds them here. It imports one only when it meets a class from that package, and asks its
`library_for(kind)`, which gives a `Library`, or None if the class is not an array.
"""
