from gpugrid.cli import main

main()
