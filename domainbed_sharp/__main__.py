from domainbed_sharp.scripts.main import main

if __name__ == "__main__":
    main()
