from pgthrottle.cli import main

main()
