"""Amaranth units, the Xilinx cells below them, and their stitching into one accelerator."""
