from cofit.cli import main

main(prog_name="cofit")
