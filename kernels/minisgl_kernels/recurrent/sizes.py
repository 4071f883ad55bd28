"""The sizes that the recurrent kernels take. Configs are checked against them, without loading torch."""

HEAD_SIZES = (16, 32, 64, 128)  # of the gated delta rule, for keys and for values
