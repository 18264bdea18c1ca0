//go:build unix

package redistest

import "syscall"

// Freeze stops the process. Its port goes on accepting connections.
func (s *Server) Freeze() { must(s.t, s.cmd.Process.Signal(syscall.SIGSTOP)) }

// Thaw lets a frozen process go on.
func (s *Server) Thaw() { must(s.t, s.cmd.Process.Signal(syscall.SIGCONT)) }
