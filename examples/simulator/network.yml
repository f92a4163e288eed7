# ASTRA-sim 2: two servers of eight.
topology: [ Switch, Switch ]
npus_count: [ 8, 2 ]
bandwidth: [ 300.0, 25.0 ]
latency: [ 700.0, 2000.0 ]
