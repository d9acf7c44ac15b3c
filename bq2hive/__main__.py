from bq2hive.cli.main import main

main()
