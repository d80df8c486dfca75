from workers.workloads.kmeans import main

main()
