"""How `MatrixMESU` learns: the algebra, a layer's step, a network's, and their two uses."""
