from dlmsteer.cli.main import main

main()
