"""The rules for `ip_name`, which becomes an identifier in Verilog, Tcl and C, and a file name."""

import re

DEFAULT_IP_NAME = "accelerator"
MAX_IP_NAME_LENGTH = 48  # Vivado repeats the name in paths, which Windows limits to 260 characters

# The keywords of IEEE 1800, which include Verilog's, then the names that Verilator and Icarus Verilog add.
VERILOG_KEYWORDS = frozenset(
    """
    accept_on alias always always_comb always_ff always_latch and assert assign assume automatic before begin bind bins
    binsof bit break buf bufif0 bufif1 byte case casex casez cell chandle checker class clocking cmos config const
    constraint context continue cover covergroup coverpoint cross deassign default defparam design disable dist do edge
    else end endcase endchecker endclass endclocking endconfig endfunction endgenerate endgroup endinterface endmodule
    endpackage endprimitive endprogram endproperty endsequence endspecify endtable endtask enum event eventually expect
    export extends extern final first_match for force foreach forever fork forkjoin function generate genvar global
    highz0 highz1 if iff ifnone ignore_bins illegal_bins implements implies import incdir include initial inout input
    inside instance int integer interconnect interface intersect join join_any join_none large let liblist library local
    localparam logic longint macromodule matches medium modport module nand negedge nettype new nexttime nmos nor
    noshowcancelled not notif0 notif1 null or output package packed parameter pmos posedge primitive priority program
    property protected pull0 pull1 pulldown pullup pulsestyle_ondetect pulsestyle_onevent pure rand randc randcase
    randsequence rcmos real realtime ref reg reject_on release repeat restrict return rnmos rpmos rtran rtranif0
    rtranif1 s_always s_eventually s_nexttime s_until s_until_with scalared sequence shortint shortreal showcancelled
    signed small soft solve specify specparam static string strong strong0 strong1 struct super supply0 supply1
    sync_accept_on sync_reject_on table tagged task this throughout time timeprecision timeunit tran tranif0 tranif1 tri
    tri0 tri1 triand trior trireg type typedef union unique unique0 unsigned until until_with untyped use uwire var
    vectored virtual void wait wait_order wand weak weak0 weak1 while wildcard wire with within wor xnor xor

    bool mailbox process semaphore std wone wreal
    """.split()  # noqa: SIM905
)
# Names that are taken wherever the top module is elaborated, by what takes them.
RESERVED_NAMES = {
    "a Xilinx primitive": (
        r"(LUT|CARRY|MUXF|DSP|RAMB?|ROM|URAM|SRLC?)\d\w*|(FD|LD)[CPRS]E|[IO]BUF|BUFG|INV|VCC|GND|MUXCY|XORCY|PS[78]"
    ),
    "a port of the top module": r"ap_clk|ap_rst_n|[sm]_axis?_\w+",
    "Vivado's block design": r"system(_wrapper)?",
    "bitfold's testbench or its timing models": r"testbench|timing(_cells|_map|_ultrascale)?",
}


def validate_ip_name(name: str) -> str:
    """Return `name`, or raise `ValueError` with the reason why it cannot name an IP."""
    if len(name) > MAX_IP_NAME_LENGTH:
        raise ValueError(f"it has {len(name):,} characters. Use at most {MAX_IP_NAME_LENGTH}.")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not an identifier. Use ASCII letters, digits and _, and start with a letter.")
    if name in VERILOG_KEYWORDS:
        raise ValueError(f"'{name}' is a Verilog keyword. Use another name, such as 'my_{name}'.")
    for owner, pattern in RESERVED_NAMES.items():
        if re.fullmatch(pattern, name):
            raise ValueError(f"'{name}' is reserved for {owner}. Use another name, such as 'my_{name}'.")
    return name
