# Runs a Vivado script in tclsh, and appends each Vivado command to the file $CALLS as a line of tab-separated words.
# Any command that is not listed here is an error.
# $FAULT is empty, "synthesis", "timing", "no board files", "fixed clock", "wrong constraint" or "hang".
proc record_call {args} {
    set log [open $::env(CALLS) a]
    puts $log [join $args \t]
    close $log
}
proc define_command {name {body {}}} {
    proc $name {args} "record_call $name {*}\$args\n$body"
}
proc write_file {path text} {
    file mkdir [file dirname $path]
    set file [open $path w]
    puts $file $text
    close $file
}

foreach name {
    add_files apply_bd_automation assign_bd_address close_project connect_bd_intf_net connect_bd_net create_bd_cell
    create_bd_design create_project current_fileset current_project generate_target make_wrapper open_run
    save_bd_design update_compile_order update_ip_catalog validate_bd_design wait_on_run
} {define_command $name}
namespace eval ipx {}
foreach name {associate_bus_interfaces create_xgui_files current_core package_project save_core update_checksums} {
    define_command ipx::$name
}
foreach name {get_bd_cells get_bd_intf_pins get_bd_pins get_clocks get_files get_runs} {
    define_command $name {lindex $args 0}
}
define_command version {return stand-in}
define_command get_board_parts {if {$::env(FAULT) ne "no board files"} {string map {* 1.0} [lindex $args end]}}

# The fabric clock is a 1,000 MHz PLL over the nearest divider. The Ultra96-V2's preset fixes it at 100 MHz.
set divider 10
set is_clock_fixed 0
define_command set_property {
    lassign $args name value
    if {$name eq "board_part"} {set ::is_clock_fixed [string match *ultra96v2* $value]}
    if {$name ne "-dict"} return
    foreach key {CONFIG.PCW_FPGA0_PERIPHERAL_FREQMHZ CONFIG.PSU__CRL_APB__PL0_REF_CTRL__FREQMHZ} {
        if {[dict exists $value $key] && !$::is_clock_fixed && $::env(FAULT) ne "fixed clock"} {
            set ::divider [expr {round(1000.0 / [dict get $value $key])}]
        }
    }
    if {[dict exists $value CONFIG.PSU__OVERRIDE__BASIC_CLOCK]} {
        set ::is_clock_fixed [dict get $value CONFIG.PSU__OVERRIDE__BASIC_CLOCK]
    }
}
define_command get_property {
    if {[lindex $args 0] in {CONFIG.PCW_ACT_FPGA0_PERIPHERAL_FREQMHZ CONFIG.PSU__CRL_APB__PL0_REF_CTRL__ACT_FREQMHZ}} {
        return [expr {1000.0 / $::divider}]
    }
    set period [expr {$::env(FAULT) eq "wrong constraint" ? 20.0 : double($::divider)}]
    dict get [list PERIOD $period STATUS ERROR STATS.WHS 0.05 \
        STATS.WNS [expr {$::env(FAULT) eq "timing" ? -0.25 : 1.25}] \
        PROGRESS [expr {$::env(FAULT) eq "synthesis" ? "0%" : "100%"}]] [lindex $args 0]
}
define_command launch_runs {
    set project project/system/system
    if {$::env(FAULT) eq "hang"} {
        puts "bitfold: child [exec sleep 600 &]"
        flush stdout
        after 600000
    } elseif {$::env(FAULT) eq "synthesis"} {
        write_file $project.runs/synth_1/runme.log "INFO: no error yet\nERROR: \[Common 17-345\] A valid license was not found"
    } elseif {"write_bitstream" in $args} {
        write_file $project.runs/impl_1/system_wrapper.bit "This is no bitstream: a test wrote it."
        write_file $project.gen/sources_1/bd/system/hw_handoff/system.hwh "This is no handoff file: a test wrote it."
    }
}
define_command report_timing_summary {write_file [lindex $args 1] "No timing was analysed."}
define_command report_utilization {
    write_file [lindex $args 1] "
| Slice LUTs*             | 1234 |     0 |     53200 |  2.32 |
|   LUT as Logic          | 1200 |     0 |     53200 |  2.26 |
| Slice Registers         | 2345 |     0 |    106400 |  2.20 |
| Block RAM Tile    |  3.5 |     0 |       140 |  2.50 |
| DSPs      |    0 |     0 |       220 |  0.00 |"
}

source [lindex $argv [lsearch $argv -source]+1]
