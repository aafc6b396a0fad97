from nibble.cli import main

main()
