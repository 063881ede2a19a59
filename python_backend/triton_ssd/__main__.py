from triton_ssd.cli.main import main

if __name__ == "__main__":  # TensorRT-LLM's workers import the main module again.
    main()
