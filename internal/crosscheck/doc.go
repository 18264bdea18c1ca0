// Package crosscheck tests the library against tools written by others. It is a
// module of its own, so that users do not depend on them.
package crosscheck
