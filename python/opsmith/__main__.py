from opsmith._cli import main

main()
