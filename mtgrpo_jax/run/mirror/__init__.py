"""`--mirror`: keeps a work folder in an object store, and fetches it from there.

The store holds the run's files under their own names, and an index that lists them with their checksums. Only what the
index lists counts. It is written after the files, and no object that it lists is ever overwritten, so wherever a run
dies, the index describes a state that the work folder once had.
"""
