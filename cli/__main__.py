from rangegate.cli.main import main

main()
