from bench.backdoors.suite import main

if __name__ == "__main__":
    main()
