# Sets the fabric clock to the highest frequency that the processor generates without exceeding clock_mhz.
# The result is actual_mhz.
set clock_tolerance 1.001 ;# tools round a 33.333 MHz crystal differently

# Vivado selects the nearest divider, which may give a higher frequency. The request is then lowered.
for {set percent 100} {$percent > 50} {incr percent -1} {
    configure_cell ps $ps(requested_mhz) [expr {round($clock_mhz * $percent * 10) / 1000.0}]
    set actual_mhz [get_property CONFIG.$ps(actual_mhz) [get_bd_cells ps]]
    if {$actual_mhz <= $clock_mhz * $clock_tolerance} break
}
if {$actual_mhz > $clock_mhz * $clock_tolerance || 1000.0 / $actual_mhz > 1000.0 / $clock_mhz + $max_period_step_ns} {
    puts "ERROR: the processor generates $actual_mhz MHz for the design's $clock_mhz MHz.\
        Change synth_clk_period_ns, or check that the board's preset does not fix the clock."
    exit 1
}
