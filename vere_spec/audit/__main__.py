from vere_spec.audit.command import main

raise SystemExit(main())
