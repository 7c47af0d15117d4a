// For timing only: a flip-flop with the Artix-7 delays, in picoseconds, that Yosys's own model states only under
// conditions that its `sta` does not evaluate.
module bitfold_timed_flop (output Q, input C, D, CE, R);
  specify
    $setup(D, posedge C, 0);
    $setup(CE, posedge C, 109);
    $setup(R, posedge C, 404);
    (posedge C => (Q : D)) = 303;
  endspecify
endmodule
