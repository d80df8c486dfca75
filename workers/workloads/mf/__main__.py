from workers.workloads.mf import main

main()
