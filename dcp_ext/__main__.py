from dcp_ext.cli.app import main

main()
