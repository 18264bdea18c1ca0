version: "2"
linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, gosec, nolintlint, revive, testifylint, unconvert, unparam]
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Test code runs programs, reads its own files and seeds its randomness.
      - path: _test\.go|redistest/|bench/
        linters: [gosec]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
