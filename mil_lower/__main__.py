from mil_lower.cli import main

main()
