//! OCI images to trees and back, and trees to root disks.
