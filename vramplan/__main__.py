from vramplan.cli.main import main

main()
