from crosspath.cli import main

main()
