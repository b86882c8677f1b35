from vere_spec.cli.main import main

if __name__ == "__main__":
    main()
