#!/bin/bash
perl -MIO::Socket::INET -e '
  $server = IO::Socket::INET->new(LocalPort => 8123, Listen => 5, ReuseAddr => 1) or die;
  exit if fork;
  while ($client = $server->accept) { print $client "hello\n"; close $client }
' > /dev/null 2>&1
