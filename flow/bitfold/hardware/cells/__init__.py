"""Small Verilog modules with two forms: Xilinx primitives and, under BITFOLD_PORTABLE, word-wide logic."""
