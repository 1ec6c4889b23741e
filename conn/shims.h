/* SPDX-License-Identifier: GPL-2.0 */
/* Inline functions and macros that only the safe API needs. */
#ifndef RDMA_RW_RS_CONN_SHIMS_H
#define RDMA_RW_RS_CONN_SHIMS_H

#include <rdma/rdma_cm.h>

struct rdma_cm_id *rs_shim_rdma_create_id(rdma_cm_event_handler handler, void *context);
int rs_shim_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr);
int rs_shim_ib_dma_map_single(struct ib_device *dev, void *bytes, size_t size,
			      enum dma_data_direction dir, u64 *addr);
void rs_shim_ib_dma_unmap_single(struct ib_device *dev, u64 addr, size_t size,
				 enum dma_data_direction dir);
void rs_shim_sg_set_buf(struct scatterlist *sg, void *bytes, unsigned int size);
struct workqueue_struct *rs_shim_alloc_workqueue(void);
void rs_shim_module_get(void);
void rs_shim_module_put(void);

#endif /* RDMA_RW_RS_CONN_SHIMS_H */
