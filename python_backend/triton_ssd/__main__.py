from triton_ssd.cli.main import main

main()
