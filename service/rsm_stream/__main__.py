from rsm_stream.cli import main

main()
