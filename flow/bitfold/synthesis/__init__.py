"""Synthesizes generated Verilog with Yosys, for its area and timing."""
