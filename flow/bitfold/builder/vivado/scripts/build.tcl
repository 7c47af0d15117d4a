# From Verilog to a bitstream for PYNQ, in results/ beside this file. It needs nothing outside this directory:
#     vivado -mode batch -source build.tcl
cd [file dirname [file normalize [info script]]]
source package_ip.tcl

puts "bitfold: creating the block design"
create_project -force system project/system -part $part
set_property ip_repo_paths [list [file normalize ip]] [current_project]
update_ip_catalog

set has_preset 0
foreach name $board_files {
    if {[llength [set matches [get_board_parts -quiet -latest_file_version $name:*]]]} {
        set_property board_part [lindex $matches 0] [current_project]
        set has_preset 1
        break
    }
}
if {!$has_preset && $is_board_file_required} {
    puts "ERROR: Vivado has no board file $board_files. Install it, or correct board_part; get_board_parts lists them."
    exit 1
} elseif {!$has_preset && $preset_file eq ""} {
    # Under PYNQ the boot image sets up the processor, so the bitstream does not depend on the preset.
    puts "bitfold: Vivado lacks the board files, so the processor keeps its default settings"
}
source block_design.tcl

set design [get_files system.bd]
set_property synth_checkpoint_mode None $design
generate_target all $design
add_files -norecurse [make_wrapper -files $design -top]
set_property top system_wrapper [current_fileset]
update_compile_order -fileset sources_1

proc finish_run {run args} {
    launch_runs $run {*}$args
    wait_on_run $run
    if {[get_property PROGRESS [get_runs $run]] ne "100%"} {
        puts "ERROR: the run $run failed: [get_property STATUS [get_runs $run]]"
        exit 1
    }
}
puts "bitfold: synthesizing"
finish_run synth_1
puts "bitfold: placing and routing"
set_property STEPS.PHYS_OPT_DESIGN.IS_ENABLED true [get_runs impl_1]
finish_run impl_1 -to_step write_bitstream

open_run impl_1
file mkdir results
report_utilization -file results/utilization.rpt
report_timing_summary -file results/timing.rpt
set period [get_property PERIOD [get_clocks $ps(timing_clock)]]
set timed_mhz [expr {1000.0 / $period}]
if {$timed_mhz > $actual_mhz * $clock_tolerance || $actual_mhz > $timed_mhz * $clock_tolerance} {
    puts "ERROR: timing was analysed at $period ns, but the processor generates $actual_mhz MHz.\
        Check the constraints on $ps(timing_clock)."
    exit 1
}
set setup [get_property STATS.WNS [get_runs impl_1]]
set hold [get_property STATS.WHS [get_runs impl_1]]
if {$setup < 0 || $hold < 0} {
    puts "ERROR: timing is not met at $period ns: the setup slack is $setup ns, and the hold slack $hold ns.\
        Raise synth_clk_period_ns, or lower target_fps."
    exit 1
}

file copy -force project/system/system.runs/impl_1/system_wrapper.bit results/accelerator.bit
# It is in system.gen from Vivado 2020.2 on, and in system.srcs before.
file copy -force [lindex [glob project/system/system.*/sources_1/bd/system/hw_handoff/system.hwh] 0] \
    results/accelerator.hwh
set summary [open results/accelerator.json w]
puts $summary [format {{
 "hash": "%s", "target": {"board": "%s", "part": "%s", "clock_mhz": "%s"},
 "tool": "Vivado %s", "clock_mhz": %f, "setup_slack_ns": %f, "hold_slack_ns": %f
}} $hash $board $part $clock_mhz [version -short] $timed_mhz $setup $hold]
close $summary
puts "bitfold: done"
