from jaxlin.commands.main import main

main()
