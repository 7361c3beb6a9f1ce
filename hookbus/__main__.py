from hookbus._cli.commands import main

main(prog_name="hookbus")
