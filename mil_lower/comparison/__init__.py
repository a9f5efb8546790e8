"""How far a result is from what it should be, and the records that say so.

The judge (`arrays`, `parts`, `judging` and `objects`) is copied into each kit, so it imports only itself and NumPy.
"""
