"""GEMMs with 4-bit weights: INT4, NVFP4 and MXFP4."""
