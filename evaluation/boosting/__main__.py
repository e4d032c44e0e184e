"""Run the comparison."""

from evaluation.boosting.comparison import main

if __name__ == "__main__":
    main()
