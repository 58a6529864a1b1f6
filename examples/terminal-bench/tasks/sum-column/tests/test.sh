#!/bin/bash
written=0 right=0
[ -f /app/total.txt ] && written=1
[ "$(cat /app/total.txt)" = 1065 ] && right=1
echo "{\"reward\": $right, \"written\": $written}" > /logs/verifier/reward.json
