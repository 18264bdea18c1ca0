// Package integration tests the library from outside: one behaviour suite on the
// memory store, miniredis and a real server, and then real topologies and failures.
package integration
