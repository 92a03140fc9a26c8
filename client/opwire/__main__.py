from opwire.cli import main

main(prog_name="opwire")
