"""Simulates generated Verilog with Verilator, and compares it with the golden model."""
