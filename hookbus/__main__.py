from hookbus.cli import main

main(prog_name="hookbus")
